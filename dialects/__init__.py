"""The IR: the sw ops, the simd ops of the loop level, and the attributes that carry decisions."""
