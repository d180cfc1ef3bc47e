"""The SGLang plugin: `--attention-backend fp4_stream`."""
