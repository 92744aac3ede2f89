"""The processes that hold the models, and the Ray that they run on."""
