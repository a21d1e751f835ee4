"""Tools for a backdoor that is found later: inspection, attribution, unlearning and removal."""
