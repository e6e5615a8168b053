"""Small numerical helpers that know nothing about membership."""
