"""From the results of the stages to faults, costs and a verdict."""
