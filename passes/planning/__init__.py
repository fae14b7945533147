"""Problems, their legal plans, the cost model and the policies that choose."""
