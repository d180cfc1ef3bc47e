"""The `accurate` preset: a decode reads residual planes where the attention weight lies."""
