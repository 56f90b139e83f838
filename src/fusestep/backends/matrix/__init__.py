"""The matrix stage: orthogonalising stacks of equal matrices between two elementwise passes."""
