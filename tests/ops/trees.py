def random_tree(rng, size):
    """Each column's entry of `Batch.skipped`. Any earlier column may be the parent."""
    ancestors = [1]
    for column in range(1, size):
        parent = column - 1 if rng.random() < 0.5 else rng.randrange(column)
        ancestors.append(ancestors[parent] | 1 << column)
    return [~mask & (1 << column) - 1 for column, mask in enumerate(ancestors)]
