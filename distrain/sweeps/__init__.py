"""What a sweep needs apart from Ray: its trials' configs, its stored state, and the rules for stopping trials."""
