"""Changes a model as its plan says, in steps that `restore` undoes."""
