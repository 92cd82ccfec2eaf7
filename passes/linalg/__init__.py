"""The parts of `convert-linalg-to-gemm`.

It labels each dimension of the product's result with the problem axis that it runs along, and
carries the labels forward through the ops that follow (`fusion`) and backward to what they read
(`terms`). An op joins the kernel if the labels show that it is one of the dialect's. A function of
several kernels is read a part at a time, and then put together again (`joining`, `views`).
"""
