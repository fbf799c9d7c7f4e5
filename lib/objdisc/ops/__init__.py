"""Stateless tensor functions with static shapes.

Shape letters, here and in `objdisc.models`: B images, H x W patches, L backbone layers, C channels, R boxes.
A box is float32 `x1, y1, x2, y2`. Its unit is the patch until it is stored in `Regions`, which are in pixels.

Inference code, here and in `objdisc.models`, has these constraints:

- It is traced for ONNX, where `len(tensor)`, `int(tensor)` and `torch.tensor([width])` would turn the sizes of the
  traced image into constants. Use `tensor.shape` and `make_size_tensor` instead.
- It is batched with `torch.vmap` and captured as a CUDA graph, so no shape may depend on a tensor's values, and no
  tensor may be copied from the CPU.
"""
