"""Exact curvature of the pretrained distilgpt2 on a line of text, checked against autograd."""

import argparse
import copy
import time

import peft
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer

from o2grad import O2Model

# The opening of Lewis Carroll's Alice's Adventures in Wonderland (1865), in the public domain.
TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, "
    "and of having nothing to do"
)
EIGENVALUES = 3


def layer_norm(net, batch):
    """The dense Hessian by the last LayerNorm. Nothing is spent on what is frozen."""
    net.requires_grad_(False)
    net.transformer.ln_f.requires_grad_()
    return dense(net, batch)


def lora(net, batch):
    """The dense Hessian by an adapter of rank 1 on the last attention layer, at its start."""
    last = f"transformer.h.{net.config.n_layer - 1}.attn.c_proj"
    config = peft.LoraConfig(r=1, target_modules=[last], fan_in_fan_out=True)
    return dense(peft.get_peft_model(net, config).eval(), batch)


def whole(net, batch):
    """The largest eigenvalues of the Hessian by all parameters, and their worst residual."""
    values, vectors = hessian(net, batch).top(EIGENVALUES)
    product = autograd_product(net, batch)
    pairs = zip(values, vectors.T, strict=True)
    return values, max((product(v) - value * v).norm() for value, v in pairs) / values[0]


STUDIES = {"layer-norm": layer_norm, "lora": lora, "whole": whole}


def hessian(net, batch):
    model = O2Model(net)
    return model.hessian(model(**batch).loss)


def dense(net, batch):
    """The largest eigenvalues, and the matrix's worst relative error along random vectors."""
    matrix = hessian(net, batch).to_dense()
    product = autograd_product(net, batch)
    pairs = [(matrix @ v, product(v)) for v in torch.randn(3, len(matrix))]
    error = max((found - expected).norm() / expected.norm() for found, expected in pairs)
    return torch.linalg.eigvalsh(matrix).flip(0)[:EIGENVALUES], error


def autograd_product(net, batch):
    """The Hessian-vector product by PyTorch's double backward, in float64."""
    net = copy.deepcopy(net).double()
    parameters = [p for p in net.parameters() if p.requires_grad]

    def flat_gradient(output, *vector, **options):
        parts = torch.autograd.grad(output, parameters, *vector, **options)
        return torch.cat([part.flatten() for part in parts])

    # Fused attention has no double backward, and the net's own loss is always in float32.
    with sdpa_kernel(SDPBackend.MATH):
        logits = net(**batch).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    gradient = flat_gradient(loss, create_graph=True)
    return lambda v: flat_gradient(gradient, v.double(), retain_graph=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", choices=STUDIES, action="append", help="by default, all")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--text", default=TEXT)
    arguments = parser.parse_args()

    batch = AutoTokenizer.from_pretrained(arguments.model)(arguments.text, return_tensors="pt")
    batch["labels"] = batch["input_ids"]
    if (tokens := batch["labels"].numel()) < 2:
        parser.error("--text needs at least two tokens, so that there is one to predict")
    for name in arguments.study or STUDIES:
        torch.manual_seed(0)
        net = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        start = time.perf_counter()
        values, error = STUDIES[name](net, batch)
        size = net.num_parameters(only_trainable=True)
        print(f"{name}: {size:,} parameters, {tokens} tokens, {time.perf_counter() - start:.0f} s")
        print("  largest eigenvalues:", ", ".join(f"{value:.5g}" for value in values))
        print(f"  error against autograd: {error:.1e}", flush=True)


if __name__ == "__main__":
    main()
