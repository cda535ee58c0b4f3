"""Pretrained weights: finding them, pinning their version, and reading and writing their files.

revisions       pins hub repositories and local folders, and loads transformers and diffusers models from them
weights         `WeightSource`, a lazily read state dict, and wrappers that rename, cast, chain and merge it
files           weight sources for a single safetensors or pickle file
folders         reads and writes a model folder in diffusers' layout
serialization   writes safetensors files without holding a whole model in memory
lora            the names of LoRA tensors, and scaling adapters for sampling
adapter_names   another codebase's names for a network's layers, as a table
adapter_reading reads other tools' LoRA, DoRA and LoKr files
adapter_writing writes adapters and whole networks for other tools
assets          metadata saved with the weights, and a run's copies of frozen encoders
offload         offloads a frozen encoder that does not fit on the GPU
mirror          keeps hub downloads in the run store, for nodes without a persistent disk
verbosity       silences transformers' warnings
whisper         Whisper's language codes and text normalization, and word error counts
"""
