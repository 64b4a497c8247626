- best_avg_dice_score: 0.3333333432674408
  best_avg_dice_score_epoch: 0
- best_avg_dice_score: 0.35593220591545105
  best_avg_dice_score_epoch: 1
- best_avg_dice_score: 0.3684210479259491
  best_avg_dice_score_epoch: 2
