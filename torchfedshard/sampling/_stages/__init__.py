"""The stages of an order: source, draw, arrange, split, tail and batch. All are pure."""
