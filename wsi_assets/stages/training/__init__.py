"""What the stages that train networks share."""
