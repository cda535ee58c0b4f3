"""The worker half: the loop and all that it drives. Only specs.py is free of torch."""

import logging

# Importing torchao, as transformers does too, makes torch warn of what no user can mend.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in record.getMessage())
