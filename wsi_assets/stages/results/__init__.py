"""What the stages of `experiment` use to predict held-out bags, judge those predictions and lay them out as tables."""
