"""Linear and logistic models on tables."""
