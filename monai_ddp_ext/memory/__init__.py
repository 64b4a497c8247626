"""Going on when memory runs out. The parent chooses the `Remedies`, and the modules in `worker` apply them."""
