"""What finetune.py needs around its loop: flags, labeled data, and the loaded head."""
