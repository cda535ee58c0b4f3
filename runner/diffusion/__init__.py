"""What the picture and video recipes share: VAEs, prompt encoders, attention, and diffusers' folder layout."""

import logging

# diffusers looks for classes that torchao has dropped. They matter only to its own quantised pickles.
logging.getLogger("diffusers.quantizers.torchao.torchao_quantizer").setLevel(logging.ERROR)
