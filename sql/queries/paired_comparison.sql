-- Test AUC of one experiment minus another's on the same folds, with a 95% interval. The better one is first.
FROM paired_comparisons
WHERE difference > 0 OR (difference = 0 AND experiment < baseline)
ORDER BY experiment, difference;
