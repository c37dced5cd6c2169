"""Generation: the streaming decoder, its searches and its rules."""
