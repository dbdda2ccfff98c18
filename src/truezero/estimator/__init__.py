"""Works out what a run would hold and send, from a model on the meta device."""
