"""The frozen VAEs (`[model.vae]`) and prompt encoders (`[model.text]`) that any recipe can use."""
