"""How far a training is. Workers send their `progress`, and the supervisor's `keeper` writes it down."""
