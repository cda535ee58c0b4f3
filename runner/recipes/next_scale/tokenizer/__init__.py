"""VAR's multi-scale VQ tokenizer, and the `"multiscale_vq"` stage that trains it."""
