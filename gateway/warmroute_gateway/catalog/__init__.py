"""Which names clients can ask for, and the model that each stands for."""
