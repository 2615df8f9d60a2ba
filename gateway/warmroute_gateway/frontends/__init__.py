"""The gateway's ports. They turn HTTP into calls on the other packages, and decide nothing."""
