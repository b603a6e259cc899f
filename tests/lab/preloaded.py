"""What the server that forks the tests' workers loads, once for all of them."""

import gc

import torch._dynamo  # noqa: F401

import adlr.lab.run.trainer  # noqa: F401

gc.freeze()  # or a worker's first collection would copy every page
