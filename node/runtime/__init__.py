"""What posters, miners and verifiers all run on."""
