"""Building blocks that the recipes share. Third-party recipes may import them too.

flow_matching.py   interpolation, timestep sampling and shift, schedules, Euler integration
timesteps.py       the forward processes of flow models and DDPMs, and their timestep densities
pipeline.py        reads a diffusers pipeline's configs, and loads its frozen components
family.py          `Family`, the base class that adapts one pipeline to the diffusers recipe
config.py          the `[model]` and `[sample]` keys of text-conditioned video transformers
data.py            base classes for the data module and dataset of captioned images and videos
latents.py         base classes for the encoders that cache VAE latents
captions.py        the encoder that caches text embeddings
clips.py           reading clips into their buckets, and writing generated ones
sampler.py         the base class for samplers that need frozen encoders
attention.py       joint attention over text and video tokens
initializer.py     weight initialization for diffusers' transformers
encoders/          the frozen VAEs and prompt encoders
"""

import logging

# diffusers warns about classes that torchao has removed. It needs them only to unpickle its own quantized weights.
logging.getLogger("diffusers.quantizers.torchao.torchao_quantizer").setLevel(logging.ERROR)
