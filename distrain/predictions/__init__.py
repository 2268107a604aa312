"""The files of a prediction: the parts that workers write as they go, and the one that they are joined into."""
