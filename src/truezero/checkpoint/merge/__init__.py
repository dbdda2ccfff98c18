"""`truezero export --merge`: a peft LoRA run as one ordinary model, made a layer at a time.

skeleton.py   builds the run's peft model on the meta device, and refuses what peft cannot merge
sources.py    reads one tensor, from the checkpoint or from the base model's folder
model.py      fills one of the skeleton's layers, has peft merge it, and hands the result to the export

These import transformers and peft, so only a merge imports them.
"""
