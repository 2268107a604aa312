"""What a sweep needs apart from Ray: its trials' configs, and the ledger in its folder."""
