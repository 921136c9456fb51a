"""The three published network architectures, and how they are run. Only torch and MONAI are needed here."""
