"""Triton kernels, each with the function that launches it. Only `gpu_kernels.load` imports these.

No launch waits for the device, so a CUDA graph can hold any of them. Arguments that change from batch to batch are
not specialized on, so that the code that was checked is the code that runs.
"""
