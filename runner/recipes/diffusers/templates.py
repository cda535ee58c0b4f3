"""The recipe's entries in `runner new`."""

from runner.plugin import Template

DDPM = Template(small="pretrained/ddpm_lora.toml")
FLUX = Template(full="full/flux_lora.toml")
FLUX2_KLEIN = Template(full="full/flux2_klein_lora.toml")
QWEN_IMAGE = Template(full="full/qwen_image_lora.toml")
QWEN_IMAGE_EDIT = Template(full="full/qwen_image_edit_lora.toml")
Z_IMAGE = Template(full="full/z_image_lora.toml")
KREA2 = Template(full="full/krea2_lora.toml")
WAN = Template(full="full/wan_t2v_lora.toml")
WAN_I2V = Template(full="full/wan_i2v_lora.toml")
WAN22 = Template(full="full/wan22_t2v_lora.toml")
SD35 = Template(full="full/sd35_lora.toml")
SDXL = Template(full="full/sdxl_lora.toml")
