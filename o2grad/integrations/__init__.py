"""Callbacks that run a `Monitor` in other libraries' training loops.

`o2grad.integrations.lightning` and `o2grad.integrations.transformers` each have a callback. Each
imports its library, so `import o2grad` imports neither.
"""
