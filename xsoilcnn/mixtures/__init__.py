"""Gaussian mixtures: EM, and the choice by BIC."""
