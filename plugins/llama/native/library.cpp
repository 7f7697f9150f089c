int sm_x;
