"""`branch_from`: a new run that goes on from a checkpoint of another, its trunk."""
