"""The arithmetic of tflite-micro's signal library, for its ops and for the micro front end."""
