"""The processes that tests begin must work without the torch extra. tensorboardX would spend seconds importing it."""

raise ModuleNotFoundError("No module named 'torch'", name="torch")
