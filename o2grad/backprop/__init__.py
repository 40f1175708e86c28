"""The second-order pass: tape, plan, sweep and assembly."""
