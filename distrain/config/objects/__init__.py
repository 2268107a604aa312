"""Objects that a program gives in place of a `use`: a task, a Dataset, a callback or a function of rows."""
