"""The Ethos-U55 and U65 command stream: its operations, its encoding, and a simulator."""
