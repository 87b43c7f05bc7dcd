"""Turns ops.yaml into C++ declarations, PHI registrations, op glue and Python bindings.

    kernels.h           each PHI kernel's signature, and a struct that hands its arguments to impl/
    register_*.cc       PD_REGISTER_KERNEL, for the four floating types of `kernel.data_type`
    glue.cc             each op's table of arguments, its check of lengths, and its InferMeta call
    loop_table.*        the table of CPU loops, which is compiled once for each instruction set
    paddle_ext/_ops.py  typed, keyword-only bindings

Registered names start with `paddle_ext_`, because they share a table with Paddle's own.
"""
