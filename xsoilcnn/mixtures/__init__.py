"""Gaussian mixtures, fitted by expectation-maximisation (EM) and chosen by BIC.

Start at `search.search_mixtures`. It takes starting partitions from `hierarchy`, and fits each with
`mixture.run_em`, whose kernels are in `em` and `covariances`. `estimator` wraps the search for scikit-learn.
"""
