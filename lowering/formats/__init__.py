"""Weight formats: how each is stored, packed, decoded and priced."""
