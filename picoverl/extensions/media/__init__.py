"""Trains on prompts with images, video and audio. Start with `store`, which explains the ids.

`rows` turns a row's media into a record in that store. When a model needs them, `decoders` opens
the files and `processing` runs the model's processor. `inputs` then feeds a packed row to the
trainer or the built-in engine, and `for_vllm` feeds vLLM.
"""
