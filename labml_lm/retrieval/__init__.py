"""kNN retrieval: the datastore, its index, and mixing neighbours into a prediction."""
