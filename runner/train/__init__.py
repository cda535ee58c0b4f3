"""The training loop and everything that runs in a worker process.

Start reading at `loop`, the algorithm. `session` builds what the loop needs, `callbacks` does the work between steps,
and `worker` is the process's entry point. Only `config` can be imported without loading torch.
"""

import logging

# Importing torchao, which transformers also does, makes torch log a warning that no user can act on.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())
# Importing a diffusers pipeline makes transformers advise installing torchvision, which runner does not use.
logging.getLogger("transformers.utils.import_utils").addFilter(
    lambda record: "requires torchvision (not installed); falling back" not in record.getMessage()
)
